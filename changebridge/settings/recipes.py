"""Recipes: named sets of overrides of the default settings."""

from typing import Any

from changebridge.settings.detector import MILD_AUGMENTATION, SMDNET_PAPER_WIDTHS

RECIPES: dict[str, dict[str, Any]] = {
    "fast": {},
    "gpu": {
        "scout": {"steps": 3000, "batch": 32, "crop": 128},
        "bridge": {
            "widths": (64, 128, 192, 256),
            "blocks": 2,
            "steps": 25_000,
            "batch": 32,
            "crop": 128,
            "learning_rate": 4e-4,
            "ema": 0.999,
        },
        "synthesis": {"batch": 16},
        "detector": {"steps": 8000, "batch": 16, "crop": 192, "learning_rate": 1e-3, "validations": 8},
    },
    "paper": {
        "scout": {"steps": 0},
        "bridge": {
            "start": "pre",
            "repaint": "tile",
            "codec": "CompVis/ldm-super-resolution-4x-openimages/vqvae",
            "network": "unet",
            "patch": 4,
            "widths": (128, 512, 1024),
            "blocks": 2,
            "cross_attention": True,
            "variance": 1.0,
            "objective": "paper",
            "epochs": 3000,
            "batch": 16,
            "crop": None,
            "learning_rate": 1e-5,
            "weight_decay": 0.2,
            "schedule": "constant",
        },
        "synthesis": {"sampling_steps": 200, "eta": 1.0},
        "detector": {
            "steps": 40_000,
            "crop": 256,
            "near_change": 0.0,
            "rotate": 0.5,
            **MILD_AUGMENTATION,
            "learning_rate": 1e-3,
            "weight_decay": 0.05,
            "schedule": "linear",
            "warm_up": 0.025,
            "validations": 10,
            "mix": "union",
            "smdnet": {"patch": 1},
        },
    },
    "demo": {
        "scout": {"backbone": None, "steps": 200, "crop": 64, "learning_rate": 4e-3},
        "bridge": {"widths": (32, 48), "steps": 300, "crop": 64},
        "detector": {"name": "tiny", "pretrained": False, "steps": 150, "crop": 64, "learning_rate": 4e-3},
        "verdict": {"seeds": 2},
    },
}
# Overrides of the `detector` section, by recipe and detector family (the name up to its first hyphen).
DETECTOR_RECIPES: dict[tuple[str, str], dict[str, Any]] = {
    ("fast", "changeformer"): {"encoder_rate": 0.25},
    ("gpu", "changeformer"): {"encoder_rate": 0.25},
    ("paper", "changeformer"): {"learning_rate": 6e-4, "encoder_rate": 0.1, "weight_decay": 0.01},
    ("paper", "smdnet"): {
        "learning_rate": 1e-4,
        "weight_decay": 1e-4,
        "schedule": "cosine",
        "warm_up": 0.01,
        "smdnet": {"inner_widths": SMDNET_PAPER_WIDTHS},
    },
}
