"""Sources of images, decoding, splits and batched augmentation."""
