"""Code that the checks of architectures and of compile parameters share."""
