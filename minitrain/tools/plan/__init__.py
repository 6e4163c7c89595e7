"""What a config would need on a world of any size."""

from minitrain.tools.plan.command import main
