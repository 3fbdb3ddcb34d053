"""Lightning loggers that continue after a resume."""
