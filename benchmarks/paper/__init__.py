"""The five tasks of the FIRM paper on CelebA and AFHQ-Cat, with one model for each dataset."""
