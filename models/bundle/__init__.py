"""The stored form of a model: card, formula, learners, storage and scoring."""
