"""The settings models of `config.toml`, its loader and its template."""
