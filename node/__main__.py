"""`python -m node` is the `prognode` command."""

from node.cli import main

if __name__ == "__main__":
    main()
