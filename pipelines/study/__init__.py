"""Study interpretation: series classification, DCE phases, SUV, ADC, masks and routing."""
