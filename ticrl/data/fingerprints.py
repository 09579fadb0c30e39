"""Page fingerprints for finding duplicate candidates, and the pairwise near-duplicate test."""

import hashlib
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ticrl.data.decoders.base import GrayImage

# Pages are always compared at this size, so that the split is independent of the model's.
FINGERPRINT_IMAGE_SIZE = 224
# Cropped on every side, because scanners add shadows and borders there.
_MARGIN = 8

_DCT_INPUT_SIZE = 52
_DCT_FREQUENCIES = 10
# Low frequencies are similar on all pages, so the weight grows with the frequency.
_DCT_WEIGHTS = np.hypot(*np.mgrid[:_DCT_FREQUENCIES, :_DCT_FREQUENCIES]).ravel()[1:]
_MIN_STROKE_CONTRAST = 5
_MIN_STROKE_PIXELS = 12

_MIN_PHASE_CORRELATION = 0.3
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-3)
# About the size of one word.
_PATCH_SIZE = (9, 9)
# Most rescans are below 0.1, and most pairs of receipts from one store are above 0.25.
_MAX_PATCH_MISMATCH = 0.13
# Above this correlation, pages differ only in artifacts such as staple holes or dust.
_DUPLICATE_CORRELATION = 0.992

FloatArray = NDArray[np.float32]


def compute_fingerprints(images: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
    """Return the cache columns "checksum" (a pixel hash) and "outline" (a DCT descriptor)."""
    checksums = b"".join(hashlib.sha256(image).digest()[:8] for image in images)
    return {
        "checksum": np.frombuffer(checksums, np.int64).reshape(-1, 1),
        "outline": np.stack([_compute_dct_descriptor(image) for image in images]),
    }


def is_blank_page(image: GrayImage) -> bool:
    """Return whether `image`, of size `FINGERPRINT_IMAGE_SIZE`, has almost no strokes."""
    stroke_pixel_count = np.count_nonzero(np.abs(_apply_bandpass(image)) > _MIN_STROKE_CONTRAST)
    return bool(stroke_pixel_count < _MIN_STROKE_PIXELS)


def is_near_duplicate(first: GrayImage, second: GrayImage) -> bool:
    """Return whether both images are scans of the same physical page.

    After alignment, no word-sized patch may differ, so a shared form or letterhead is no match.
    """
    fixed, moving = _apply_bandpass(first), _apply_bandpass(second)
    warp = _estimate_affine_warp(fixed, moving)
    if warp is None:
        return False
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    coverage = cv2.warpAffine(np.ones_like(moving), warp, moving.shape, flags=flags)
    overlap = cv2.erode(coverage, np.ones((5, 5), np.uint8), borderValue=(0,)) > 0.99
    warped = cv2.warpAffine(moving, warp, moving.shape, flags=flags)
    reference, aligned = (cv2.normalize(image * overlap, np.empty(0)) for image in (fixed, warped))
    energy = cv2.blur(reference**2 + aligned**2, _PATCH_SIZE)
    if overlap.mean() < 0.75 or not energy.any():
        return False
    # This term of the denominator keeps noise in blank regions from dominating the mismatch.
    typical_energy = (energy**2).sum() / energy.sum()
    mismatch = cv2.blur((reference - aligned) ** 2, _PATCH_SIZE) / (energy + 0.3 * typical_energy)
    return bool(
        mismatch.max() < _MAX_PATCH_MISMATCH or (reference * aligned).sum() > _DUPLICATE_CORRELATION
    )


def _compute_dct_descriptor(image: GrayImage) -> NDArray[np.float16]:
    """Return a unit vector of the ink layout that tolerates translation, or zeros if blank."""
    if is_blank_page(image):
        return np.zeros(len(_DCT_WEIGHTS), np.float16)
    size = (_DCT_INPUT_SIZE, _DCT_INPUT_SIZE)
    ink = cv2.morphologyEx(image, cv2.MORPH_BLACKHAT, np.ones((9, 9), np.uint8))
    cropped = ink[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
    density = cv2.resize(cropped, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    noise_floor = np.sort(density, axis=None)[density.size // 5]
    # The black-hat transform removes solid black regions, so add the intensity at a low weight.
    intensity = cv2.resize(~image, size, interpolation=cv2.INTER_AREA) / np.float32(1000)
    spectrum = cv2.dct(np.sqrt(np.maximum(density - noise_floor, 0) + 1) + intensity)
    descriptor = spectrum[:_DCT_FREQUENCIES, :_DCT_FREQUENCIES].ravel()[1:] * _DCT_WEIGHTS
    return np.asarray(descriptor / max(np.linalg.norm(descriptor), 1e-9), np.float16)


def _apply_bandpass(image: GrayImage) -> FloatArray:
    """Remove the background and pixel noise with a difference of Gaussians, and crop the margin."""
    values = image.astype(np.float32)
    filtered = cv2.GaussianBlur(values, (15, 15), 3) - cv2.GaussianBlur(values, (5, 5), 0.9)
    return np.asarray(filtered[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN], np.float32)


def _estimate_affine_warp(fixed: FloatArray, moving: FloatArray) -> FloatArray | None:
    """Register `moving` to `fixed` at half resolution. Return None if registration fails."""
    downsampled = cv2.pyrDown(fixed), cv2.pyrDown(moving)
    (shift_x, shift_y), peak = cv2.phaseCorrelate(downsampled[0].copy(), downsampled[1].copy())
    if peak < _MIN_PHASE_CORRELATION:
        return None
    translation = np.array([[1, 0, shift_x], [0, 1, shift_y]], np.float32)
    try:
        _, warp = cv2.findTransformECC(*downsampled, translation, cv2.MOTION_AFFINE, _ECC_CRITERIA)
    except cv2.error:
        # OpenCV raises this when the iteration does not converge.
        return None
    return np.asarray(warp * [1, 1, 2], np.float32)
