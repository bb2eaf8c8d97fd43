"""The backends behind `moda_dispatch`. Users import that package, not this one."""
