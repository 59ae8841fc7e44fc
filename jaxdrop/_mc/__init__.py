"""The sampling loops and the running moments of `jaxdrop.mc`."""
