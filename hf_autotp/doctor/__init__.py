"""Checks that a job's machines can train, and measures their rates for the planner."""
