"""From the command line to checked settings, inputs, a place to resume from and the roles."""
