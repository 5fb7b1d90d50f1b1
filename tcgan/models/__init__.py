"""The families of models: their networks, objectives and samplers."""
