"""Whatever serves one compiler: each workaround, and each faster form of a plain function."""
