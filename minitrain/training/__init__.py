"""The loop and the step. Start reading at `trainer.py`."""
