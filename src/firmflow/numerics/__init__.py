"""Array and tensor functions that depend on neither operators nor models. This file must not import torch."""
