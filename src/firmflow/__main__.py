"""`python -m firmflow`, which is also how torchrun and accelerate launch it."""

from firmflow.cli import main

main()
