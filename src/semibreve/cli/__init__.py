"""The `semibreve` command."""
