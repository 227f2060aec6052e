"""The steps of the verbs that send requests: a race, a tune and a labelling job."""
