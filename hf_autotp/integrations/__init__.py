"""Plug-ins for axolotl, ms-swift and LLaMA-Factory. Nothing else imports them, and each imports its own framework."""
