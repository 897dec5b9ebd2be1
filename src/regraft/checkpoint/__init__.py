"""A model's folder: its components and side files, where it is found, and staging a new one."""
