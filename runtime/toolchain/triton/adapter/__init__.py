"""Every use of Triton's private names, for versions 3.6 to 3.8. Importing a module here imports Triton."""
