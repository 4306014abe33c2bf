"""`python -m kvsim`."""

from kvsim.cli import program

if __name__ == "__main__":
    program()
