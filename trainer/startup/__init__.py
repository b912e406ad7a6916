"""Start-up: turning the command line into checked settings, inputs, a place to resume from and the roles."""
