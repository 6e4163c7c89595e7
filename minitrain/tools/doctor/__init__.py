"""`minitrain doctor`: check the machines that a run would use."""

from minitrain.tools.doctor.command import main
