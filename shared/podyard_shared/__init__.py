"""What the services have in common: the bus, the service shell, settings and geometry."""
