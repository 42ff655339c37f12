"""Models from textbooks and papers in six fields, in their own variables and units, each with one question.

The list was fixed before the methods for one starting point were tuned. The equations are their authors', and the
numbers are typical of the field. A question has the default tolerance, unless the model is non-linear in three or more
variables or counts molecules or people: then it has `rtol=1e-3`.
"""

from . import chemistry, ecology, epidemics, finance, neuroscience, physics

FIELDS = {
    module.__name__.rpartition(".")[2]: module.QUESTIONS
    for module in (finance, physics, chemistry, ecology, epidemics, neuroscience)
}
QUESTIONS = {name: question for questions in FIELDS.values() for name, question in questions.items()}
