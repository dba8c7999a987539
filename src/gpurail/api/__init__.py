"""The public functions. Each does what the command of its name does. Warnings go to `logging`."""
