"""Domain-randomized chests without lesions, parenchymal enhancement or scanner artifacts.

Signals are relative to unenhanced fibroglandular tissue (FGT). The skin over the sternum is at
x = y = 0, and the nipples are near z = 0.
"""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from maintenance.segmenter.fields import (
    Lattice,
    paint_tissue,
    sample_bernoulli,
    sample_log_uniform,
    sample_rotation,
    uniform,
)
from maintenance.segmenter.scene import NIPPLE_RADIUS_MM, Scene


@dataclass(frozen=True)
class Body:
    """Coordinates and signed distances in mm, negative inside."""

    z: Tensor
    y: Tensor
    x: Tensor
    half_width: float
    half_depth: float
    skin: Tensor
    muscle: Tensor
    cavity: Tensor
    arms: Tensor
    nipples: Tensor
    # In radii of the FGT cone, and of the breast.
    cone_radius: Tensor
    breast_radius: Tensor
    # The y at which the breasts leave the torso, and the |x| of their axes.
    base_y: float
    axis_x: float


def _sample_body(lattice: Lattice) -> Body:
    noise = lattice.sample_noise
    position = lattice.transform_position(sample_rotation(0.05))
    position += uniform(0, 4) * noise(uniform(18, 35), count=3)
    z, y, x = position[0] + uniform(-5, 25), position[1] + uniform(15, 45), position[2]
    lateral = x.abs()
    width, depth, power = uniform(130, 190), uniform(80, 125), uniform(2.2, 3.4)
    torso_y = y - uniform(0, 25) * ((z + 10) / 90).clamp(min=0) ** 2
    radius = ((lateral / width) ** power + ((torso_y - depth).abs() / depth) ** power) ** (
        1 / power
    )
    torso = (radius - 1) * depth
    fat_mm = uniform(2, 14) + uniform(2, 32) * (lateral / width).clamp(max=1) ** 1.5
    muscle = torso + fat_mm + uniform(0, 1.2) * noise(6)
    cavity = muscle + uniform(8, 20) + uniform(0, 14) * (z / 80).clamp(0, 1)
    if sample_bernoulli(0.8):
        # The pectoralis major leaves the ribs towards the shoulder, in front of the axilla.
        edge = width * uniform(0.45, 0.65) + uniform(0.3, 0.7) * (z + 10)
        thickness = uniform(4, 12) * ((z + uniform(10, 50)) / 60).clamp(0.01, 1.3)
        center = torso_y - uniform(14, 24) - uniform(12, 35) * (lateral / width * 1.4) ** 2
        pectoral = ((center / thickness) ** 2 + (lateral / edge.clamp(min=1)) ** 6).sqrt() - 1
        muscle = torch.minimum(muscle, torch.maximum(pectoral * thickness.clamp(min=3), torso + 3))
    latissimus = ((lateral - width + 22) / 14) ** 2 + ((y - depth * uniform(1.1, 1.4)) / 32) ** 2
    muscle = torch.minimum(muscle, torch.maximum((latissimus.sqrt() - 1) * 14, torso + 4))

    axis_x = width * uniform(0.45, 0.62)
    base_y = depth * (1 - (1 - (axis_x / width) ** power) ** (1 / power)) + 10
    radii = uniform(38, 76), uniform(28, 140), uniform(45, 85)
    bluntness, blend_mm = uniform(1.7, 3.6), uniform(2, 10)
    skin, nipples, cones, breasts = torso, [], [], []
    for side in (-1, 1):
        size = uniform(0.2, 0.6) if sample_bernoulli(0.04) else 1
        rx, ry, rz = (value * uniform(0.9, 1.1) for value in radii)
        ry *= size
        bluntness *= uniform(0.9, 1.1)
        forward = (base_y - y).clamp(min=0)
        dx = x - side * (axis_x + uniform(-0.1, 0.25) * forward)
        dz = z + uniform(-0.1, 0.3) * forward
        dy = forward + 2 * (y - base_y - 25).clamp(min=0)
        across = (dx / rx) ** 2 + (dz / rz) ** 2
        radius = (across ** (bluntness / 2) + (dy / ry) ** bluntness) ** (1 / bluntness)
        skin = -blend_mm * torch.logaddexp(-skin / blend_mm, (1 - radius) * min(rx, ry) / blend_mm)
        # The nipple lies on the skin, and often beside the foremost point of the breast.
        offset_x, offset_z = random.gauss(0, 12), random.gauss(0, 12)
        distance = ((dx - offset_x) ** 2 + (y - base_y + ry) ** 2 + (dz - offset_z) ** 2).sqrt()
        cost, index = (distance + 8 * (skin - uniform(-2.5, 2)).abs()).flatten().min(0)
        center = position.flatten(1)[:, index].view(3, 1, 1, 1)
        nipples.append((position - center).norm(dim=0) + 500 * (cost > 50))
        cones.append((across + ((y - base_y + 0.45 * ry) / (0.6 * ry + 8)) ** 2).sqrt())
        breasts.append(radius)
    arm_radius = uniform(30, 50)
    arm_x = width + arm_radius * uniform(0.5, 1.2) + uniform(-0.3, 0.3) * z
    arm_y = uniform(20, 130) + uniform(-0.5, 0.5) * z
    arms = ((lateral - arm_x) ** 2 + (y - arm_y) ** 2).sqrt() - arm_radius
    arms = torch.maximum(arms, -skin) + (0 if sample_bernoulli(0.6) else 500)
    nipple, cone, breast = (torch.minimum(*pair) for pair in (nipples, cones, breasts))
    return Body(
        z, y, x, width, depth, skin, muscle, cavity, arms, nipple, cone, breast, base_y, axis_x
    )


def _sample_fgt(lattice: Lattice, body: Body, texture: float) -> Tensor:
    """Return the FGT fraction: lobules and strands, from almost none to extremely dense."""
    noise = lattice.sample_noise
    fine = uniform(0.2, 0.9) * texture
    lobules = fine * noise(uniform(1, 2.2), uniform(1, 3.5))
    lobules += (1 - fine**2) ** 0.5 * noise(uniform(2.5, 6), uniform(1, 2.5))
    tail = (
        ((body.x.abs() - body.axis_x - uniform(20, 45)) / 22) ** 2
        + ((body.y - body.base_y) / 35) ** 2
        + ((body.z - uniform(20, 50)) / 25) ** 2
    ).sqrt() + uniform(0.3, 1.5)
    envelope = uniform(0.15, 1.15) - torch.minimum(body.cone_radius, tail)
    field = lobules + (envelope * uniform(3, 12)).clamp(max=sample_log_uniform(0.2, 4) - 0.6)
    fgt = (0.5 + field * uniform(0.8, 2) / (texture + 0.2)).clamp(0, 1)
    strands = (1 - noise(uniform(3, 6), uniform(1.5, 3)).abs() * uniform(3, 7)).clamp(0, 1)
    strands *= (envelope * 3 + 1 + 0.5 * noise(6)).clamp(0, 1) * uniform(0.2, 0.9) * texture
    ducts = (3 * (1 - body.nipples / uniform(6, 25)) + lobules - 1).clamp(0, 1) * texture
    margin_mm = uniform(2, 9) * (body.nipples / 25).clamp(0.2, 1)
    return (
        torch.stack([fgt, strands, ducts * (body.nipples < 25)]).amax(0)
        * lattice.compute_fraction(body.skin + margin_mm)
        * lattice.compute_fraction(uniform(0, 6) - body.muscle)
    )


def _paint_chest(lattice: Lattice, body: Body, image: Tensor, fat: Tensor, texture: float) -> None:
    noise, fraction = lattice.sample_noise, lattice.compute_fraction
    z, y, x = body.z, body.y, body.x

    def paint(region: Tensor, pre: float, early: float, late_ratio: float) -> None:
        level = early * (1 + texture * uniform(0.05, 0.4) * noise(uniform(1.5, 6))).clamp(min=0)
        signal = pre * (1 + texture * uniform(0, 0.2) * noise(uniform(1.2, 5)))
        paint_tissue(image, region, signal, level, level * late_ratio)

    arm_muscle = fraction(body.arms + uniform(5, 16))
    muscle = torch.maximum(fraction(body.muscle), arm_muscle)
    paint(muscle, uniform(0.55, 1.2), uniform(0.05, 0.5), uniform(1, 1.6))
    planes = (1 - (body.cavity - uniform(5, 11) + 2 * noise(9)).abs() / uniform(1, 3)).clamp(0, 1)
    paint_tissue(image, planes * muscle * texture, fat, 0.1, 0.1)
    rib_spacing = torch.sin((z + uniform(-0.3, 0.3) * x.abs()) / uniform(3.5, 5) + uniform(0, 6))
    ribs = fraction((body.cavity - 4).abs() - uniform(3, 5)) * fraction(8 * (rib_spacing + 0.3))
    paint(ribs * muscle * texture, uniform(0.2, 1.8), uniform(0, 1.1), uniform(0.7, 1.2))
    sternum = muscle * fraction(x.abs() - 13) * fraction(body.muscle + 2)
    paint(sternum * texture, uniform(0.3, 1.3), uniform(0.1, 1.4), uniform(0.7, 1.2))
    spots = (noise(uniform(1.5, 3.5)) - uniform(1.8, 3.2)).clamp(0, 0.5) * 2
    deep = torch.maximum(fraction(body.muscle + 5), arm_muscle)
    paint(spots * deep * texture, uniform(0.7, 1.2), uniform(0.5, 2), uniform(0.6, 1.3))

    cavity = fraction(body.cavity)
    paint(cavity, uniform(0.02, 0.25), uniform(0, 1), 0.7)
    paint(
        cavity * lattice.sample_tubes(8, uniform(0.5, 3.5)) * texture, uniform(0.2, 0.8), 2.5, 0.7
    )
    dome = z + ((y - body.half_depth * uniform(0.6, 1)) / uniform(11, 20)) ** 2
    abdomen = cavity * fraction(dome + uniform(20, 100) + ((x - 60) / 20) ** 2)
    paint_tissue(image, abdomen, fat, 0.1, 0.1)
    bowel = abdomen * (noise(uniform(3, 9)) * 3).clamp(0, 1)
    paint(bowel, uniform(0.5, 1.3), uniform(0.5, 2.2), uniform(0.6, 1.1))
    liver = cavity * fraction(dome + uniform(-5, 70) + ((x + 55) / uniform(10, 24)) ** 2)
    paint(liver, uniform(0.6, 1.6), uniform(0.4, 1.6), uniform(0.7, 1.1))
    heart = (
        ((x - uniform(0, 40)) / uniform(48, 75)) ** 2
        + ((y - uniform(45, 85)) / uniform(36, 55)) ** 2
        + ((z - uniform(-35, 25)) / uniform(40, 70)) ** 2
    ).sqrt() + 0.07 * texture * noise(9)
    paint(cavity * fraction((heart - 1) * 45), uniform(0.6, 1.1), uniform(0.2, 1.5), 0.8)
    septa = (noise(14).abs() * 6 + uniform(-0.5, 1.5)).clamp(0, 1)
    chambers = fraction((heart - uniform(0.75, 1)) * uniform(10, 45)) * septa
    aorta = fraction(((x - 18) ** 2 + (y - uniform(1.1, 1.4) * body.half_depth) ** 2).sqrt() - 11)
    blood = cavity * torch.maximum(chambers, aorta)
    paint(blood, uniform(0.5, 1.1), uniform(1.2, 4), uniform(0.5, 0.9))


def _sample_vessels(lattice: Lattice, body: Body, texture: float) -> Tensor:
    fraction = lattice.compute_fraction
    vessels = lattice.sample_tubes(uniform(10, 22), uniform(0.8, 2.6))
    superficial = fraction(-body.skin - uniform(8, 25))
    vessels = torch.maximum(
        vessels, lattice.sample_tubes(uniform(7, 13), uniform(0.6, 2.1)) * superficial
    )
    small = lattice.sample_tubes(uniform(4, 9), uniform(0.3, 1.1)) * texture
    deep = ((body.y - body.base_y - 25) / 15).clamp(0, 1) * ((body.z - 20) / 30).clamp(0, 1)
    large = lattice.sample_tubes(uniform(10, 20), uniform(2, 5))
    large *= torch.maximum(deep, fraction(body.arms))
    mammary = fraction(
        ((body.x.abs() - uniform(14, 24)) ** 2 + body.cavity**2).sqrt() - uniform(1, 3)
    )
    outside_cavity = fraction(torch.minimum(body.skin, body.arms) + 1.5) * fraction(-body.cavity)
    return torch.maximum(torch.stack([vessels, small, large]).amax(0) * outside_cavity, mammary)


def simulate_scene(lattice: Lattice) -> Scene:
    noise, fraction = lattice.sample_noise, lattice.compute_fraction
    body = _sample_body(lattice)
    # 0 gives the piecewise-constant tissues of a phantom.
    texture = uniform(0, 0.15) if sample_bernoulli(0.15) else uniform(0.6, 1)
    surface = torch.minimum(body.skin, body.arms)
    inside = fraction(surface)
    subcutaneous = fraction(body.skin) * fraction(-body.muscle)
    is_fat_suppressed = sample_bernoulli(0.78)
    if is_fat_suppressed:
        fat = uniform(0.12, 0.75) * torch.exp(texture * uniform(0, 0.3) * noise(28))
        if sample_bernoulli(0.35):
            unsuppressed = (noise(25) + surface / 25 - uniform(0, 1)).clamp(0, 1)
            fat += texture * unsuppressed * uniform(0.5, 2)
    else:
        fat = uniform(1.5, 3.6) * torch.exp(0.04 * texture * noise(25))
    fat *= 1 + texture * uniform(0.02, 0.12) * noise(uniform(0.8, 2), 2)

    image = torch.zeros(3, *lattice.shape, device=lattice.device)
    paint_tissue(image, inside, fat, level := uniform(0, 0.2 if is_fat_suppressed else 0.05), level)
    septa = (1 - noise(uniform(4, 8), 2).abs() * 9).clamp(0, 1) * uniform(0, 0.45) * texture
    paint_tissue(image, subcutaneous * septa, 1, 0.15, 0.25)
    fgt = _sample_fgt(lattice, body, texture)
    paint_tissue(image, fgt, 1 + texture * uniform(0.03, 0.15) * noise(uniform(1.2, 5)), 0.03, 0.05)
    if sample_bernoulli(0.3):
        # Opposed-phase cancellation in voxels of both fat and water.
        image *= 1 - texture * uniform(0.5, 2) * fgt * (1 - fgt)
    implant = torch.zeros_like(fgt)
    if sample_bernoulli(0.1):
        envelope = fraction((body.breast_radius - uniform(0.5, 0.8)) * 50)
        shell = envelope * fraction(body.skin + 8) * fraction(uniform(0, 5) - body.muscle)
        implant = shell * fraction(body.y - body.base_y - 12)
        capsule = uniform(0, 3) * implant * (1 - implant)
        paint_tissue(image, implant, uniform(0.1, 1), capsule, capsule * 1.3)
    skin_mm = uniform(1.2, 3) + uniform(0, 4) * sample_bernoulli(0.2) * (
        1.3 - body.cone_radius
    ).clamp(0, 1)
    level_map = uniform(0.05, 0.6) * (1 + 0.4 * texture * noise(12)).clamp(min=0)
    skin = inside * fraction(-surface - skin_mm)
    paint_tissue(image, skin, uniform(0.6, 1.5), level_map, level_map * 1.4)
    # A flat nipple does not protrude.
    nipple = fraction(body.nipples - uniform(3.5, 8.5)) * (inside if sample_bernoulli(0.3) else 1)
    areola = fraction(body.nipples - uniform(8, 20)) * fraction(-surface - skin_mm - uniform(0, 3))
    level = uniform(0.1, 2.2)
    paint_tissue(image, areola * inside, uniform(0.8, 1.4), level / 4, level / 3)
    if sample_bernoulli(0.4):
        level_map = level * (1.2 + surface / uniform(2, 5)).clamp(0.2, 1)
    else:
        level_map = level * (1 + 0.2 * texture * noise(2))
    paint_tissue(image, nipple, uniform(0.8, 1.4), level_map, level_map * uniform(0.8, 1.6))
    _paint_chest(lattice, body, image, fat, texture)
    vessels = _sample_vessels(lattice, body, texture) * (1 - implant)
    level = uniform(0.9, 3.3)
    paint_tissue(image, vessels, uniform(0.6, 1.2), level, level * uniform(0.55, 1.05))

    behind_base = body.y - body.base_y
    breast = torch.maximum(subcutaneous * fraction(behind_base - 42), nipple)
    is_lateral = body.x.abs() > body.axis_x + 10
    is_clear = (subcutaneous > 0.9) & (body.skin < -4) & (implant < 0.1)
    axilla = is_clear & is_lateral & (behind_base > 22) & (body.y < body.half_depth + 25)
    tail = is_lateral & (body.z > 10) & (behind_base > -25)
    site = (is_clear & (behind_base < 32) & ((body.breast_radius < 1.15) | tail)).float()
    site *= 0.35 + fgt + 0.5 * tail + 0.4 * (body.muscle < 9) + 0.1 * (body.skin > -10)
    coil = torch.exp(-(body.y + uniform(0, 80)).clamp(min=0) / random.choice((90, 150, 300, 2000)))
    return Scene.stack(
        image=image,
        tumor=0,
        breast=breast,
        fgt=fgt * (1 - implant) * (1 - vessels) * (1 - skin),
        vessel=vessels * breast,
        node=0,
        nipple=fraction(body.nipples - NIPPLE_RADIUS_MM),
        tumor_weight=1,
        breast_weight=((behind_base - 42).abs() > 8) | (subcutaneous < 0.5),
        fgt_weight=1,
        vessel_weight=breast,
        node_weight=1,
        nipple_weight=1,
        tumor_site=site,
        node_site=axilla * (body.z > -15) * (1 + (body.z > 20) * 2),
        soft_tissue=subcutaneous * (1 - implant),
        coil=coil,
    )
