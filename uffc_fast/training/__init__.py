"""Training and fine-tuning. Read it from the top down:

    run          `train` and `train_mae`: settle the config, build a task, and enter the loop
    initial      the model that `--init` names
    loop         step, log, validate, save
    trainer      one step: a task's backward pass, then the optimiser
    tasks/       what is learned: inpainting, the MAE, or a single photo
    optimiser    Adam, loss scaling, clipping and the EMA, whatever the task

`config/` has the settings, and `memory/` fits a step into a budget. The loop is served by `feed`,
`validation`, `report`, `checkpoint`, `distributed` and `signals`.
"""
