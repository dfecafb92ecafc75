// Progress, remarks and errors, shown over the photo. All of it is set as text.

const element = (id) => document.getElementById(id);

function say(text, isError) {
  element("message").hidden = !text;
  element("message").classList.toggle("is-error", isError);
  element("message-text").textContent = text;
}

export const remark = (text) => say(text, false);
export const dismiss = () => say("", false);

/** Show that `doing`, such as "fill", failed. */
export const failed = (doing, error) => say(`Cannot ${doing}: ${error.message}`, true);

/** Show `title` and the seconds while `work` runs. It may report a share that is done instead. */
export async function showing(title, work) {
  const start = performance.now();
  let share = 1;
  const update = () => {
    const seconds = Math.floor((performance.now() - start) / 1000);
    const amount = share < 1 ? `${Math.floor(100 * share)}%` : seconds ? `${seconds} s` : "";
    element("progress-amount").textContent = amount;
  };
  const timer = setInterval(update, 200);
  dismiss();
  update();
  element("progress-text").textContent = title;
  element("progress").hidden = false;
  try {
    return await work((done) => (share = done));
  } finally {
    clearInterval(timer);
    element("progress").hidden = true;
  }
}

element("dismiss").onclick = dismiss;
