"""`uffc doctor`."""

from uffc_fast.cli.options import Device, print_table


def doctor(device: Device = None) -> None:
    """Say which back end is in use on this machine, and why."""
    from uffc_fast.hardware import pick_device
    from uffc_fast.ops.backends.diagnosis import diagnose

    print_table(("what", "state"), diagnose(pick_device(device)).items())
