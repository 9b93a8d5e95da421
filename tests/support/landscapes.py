"""Simulated scans whose terrain is known. Each is its points in metres, and their LAS classes."""

import numpy as np

GROUND, VEGETATION, BUILDING, NOISE, WIRE = 2, 5, 6, 7, 14


def warehouse(rng, width=60, height=8, density=4, angle=0.0, around=20):
    """A flat, square roof in the middle of level ground."""
    size = width + 2 * around
    xy = rng.uniform(0, size, (int(size**2 * density), 2))
    turned = (xy - size / 2) @ [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    roof = (abs(turned) < width / 2).all(1)
    return np.column_stack([xy, height * roof + rng.normal(0, 0.03, len(xy))]), np.where(roof, BUILDING, GROUND)


def forest(rng, density, penetration):
    """A closed canopy on a slope, through which that share of the pulses reaches the ground."""
    xy = rng.uniform(0, 100, (int(100**2 * density), 2))
    ground = rng.random(len(xy)) < penetration
    leaves = np.maximum(20 + 3 * np.sin(xy / 2).prod(1) - rng.exponential(3, len(xy)), 2)
    return np.column_stack([xy, 0.2 * xy[:, 0] + leaves * ~ground]), np.where(ground, GROUND, VEGETATION)


def lifted(scene, heights):
    """By `heights(x, y)`."""
    points, codes = scene
    return points + np.outer(heights(*points[:, :2].T), [0, 0, 1]), codes


def with_low_noise(scene, count, rng):
    points, codes = scene
    below = points[rng.choice(np.flatnonzero(codes == GROUND), count)] - np.outer(rng.uniform(3, 20, count), [0, 0, 1])
    return np.concatenate([points, below]), np.concatenate([codes, np.full(count, NOISE)])


def with_wire(scene, share, rng):
    """A line that sags across the scene, at about the height of its tallest trees."""
    points, codes = scene
    along, size = rng.random(round(share * len(points))), points[:, 0].max()
    start, end = rng.uniform(0, size, 2)
    wire = np.column_stack([along * size, start + along * (end - start), 14 + 8 * (along - 0.5) ** 2])
    return np.concatenate([points, wire]), np.concatenate([codes, np.full(len(wire), WIRE)])
