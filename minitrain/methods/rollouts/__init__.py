"""What all on-policy methods share: prompts, the `[rollout]` table, sampling and its log."""
