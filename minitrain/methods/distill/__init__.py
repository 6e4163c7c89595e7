"""Knowledge distillation, on fixed data or on the student's own completions."""
