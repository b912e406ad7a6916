"""The driver's handles on the roles. Each makes a pool of workers look like one object."""
