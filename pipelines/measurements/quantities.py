"""The name, label and unit of every reportable measurement."""

from typing import NamedTuple

ADC_UNIT = "10⁻⁶ mm²/s"


class QuantityDefinition(NamedTuple):
    label: str
    unit: str
    decimals: int

    def format_value(self, value: float) -> str:
        separator = {"%": "", ADC_UNIT: " × "}.get(self.unit, " ")
        return f"{value:.{self.decimals}f}{separator}{self.unit}"


QUANTITIES = {
    "volume_ml": QuantityDefinition("Volume", "ml", 2),
    "diameter_mm": QuantityDefinition("Longest diameter in 3D", "mm", 1),
    "in_plane_diameter_mm": QuantityDefinition("Longest diameter in plane", "mm", 1),
    "anteroposterior_mm": QuantityDefinition("Anteroposterior size", "mm", 0),
    "transverse_mm": QuantityDefinition("Transverse size", "mm", 0),
    "craniocaudal_mm": QuantityDefinition("Craniocaudal size", "mm", 0),
    "nipple_distance_mm": QuantityDefinition("Distance from nipple", "mm", 0),
    "skin_distance_mm": QuantityDefinition("Distance from skin", "mm", 0),
    "chest_wall_distance_mm": QuantityDefinition("Distance from chest wall", "mm", 0),
    "extent_mm": QuantityDefinition("Extent of disease in this breast", "mm", 1),
    "ftv_ml": QuantityDefinition("Functional tumour volume", "ml", 2),
    "early_enhancement_pct": QuantityDefinition("Early enhancement", "%", 0),
    "peak_enhancement_pct": QuantityDefinition("Peak enhancement", "%", 0),
    "washout_pct": QuantityDefinition("Washout share", "%", 0),
    "plateau_pct": QuantityDefinition("Plateau share", "%", 0),
    "persistent_pct": QuantityDefinition("Persistent share", "%", 0),
    "adc_mean": QuantityDefinition("Mean ADC", ADC_UNIT, 0),
    "adc_darkest": QuantityDefinition("Mean ADC of the darkest part", ADC_UNIT, 0),
    "adc_parenchyma": QuantityDefinition("Mean ADC of parenchyma", ADC_UNIT, 0),
    "suv_max": QuantityDefinition("Maximum SUV", "g/ml", 2),
    "suv_mean": QuantityDefinition("Mean SUV", "g/ml", 2),
    "suv_min": QuantityDefinition("Minimum SUV", "g/ml", 2),
    "suv_peak": QuantityDefinition("Peak SUV", "g/ml", 2),
    "suv_parenchyma": QuantityDefinition("Mean SUV of parenchyma", "g/ml", 2),
    "mtv_ml": QuantityDefinition("Metabolic tumour volume", "ml", 2),
    "tlg_g": QuantityDefinition("Total lesion glycolysis", "g", 1),
    "plasma_flow": QuantityDefinition("Plasma flow", "ml/100 ml/min", 1),
    "distribution_volume": QuantityDefinition("Volume of distribution", "ml/100 ml", 1),
    "mean_transit_s": QuantityDefinition("Mean transit time", "s", 0),
    "length_mm": QuantityDefinition("Tumour length", "mm", 1),
    "largest_area_mm2": QuantityDefinition("Largest cross-sectional area", "mm²", 0),
    # Study-level measurements.
    "total_ftv_ml": QuantityDefinition("Total functional tumour volume", "ml", 2),
    "motion_mm": QuantityDefinition("Largest mean motion between phases", "mm", 1),
}
