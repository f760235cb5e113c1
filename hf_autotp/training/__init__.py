"""The drop-in arguments and trainers. They order the work; the packages below them do it."""
