"""Training, evaluation and prediction on tabular data.

`training`, `prediction` and `evaluation` each implement one command. They parse a file (`tables/`),
extract inputs and outcomes (`dataset/`, `clinical/`), and fit and validate a model (`recipes/`,
`validation/`); `report/` renders the result.

A model is stored as a `bundle`: a `card`, and a `formula` of `learners`. The `registry` lists the
installed bundles and those in `shipped/`.
"""
