"""Runs the command line as `python -m fp8cli`."""

from fp8cli.cli import main

if __name__ == "__main__":
    main()
