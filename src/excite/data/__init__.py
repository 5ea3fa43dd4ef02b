"""Sources of images, decoding, groups, splits and batched augmentation."""
