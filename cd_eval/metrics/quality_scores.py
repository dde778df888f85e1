"""The result of the quality stage, as verdicts and records store it. Importing it does not import PyTorch."""

from pydantic import BaseModel, ConfigDict, Field


class _QualityModel(BaseModel):
    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class BySource[Value](_QualityModel):
    """One quantity, measured on the synthetic pairs and on the real pairs."""

    synthetic: Value
    real: Value


class Alignment(_QualityModel):
    """How well images agree with their labels, according to a model that was not trained on synthetic pairs.

    Attributes:
        measure: The name of the metric.
        evaluator: A description of the model.
        synthetic: The metric on synthetic pairs.
        real: The metric on real validation pairs, for reference.
        samples: The number of pairs that were scored.
    """

    measure: str
    evaluator: str = Field(validation_alias="judge", serialization_alias="judge")
    synthetic: float
    real: float
    samples: BySource[int]


class ImageQuality(_QualityModel):
    """The image quality metrics of a synthetic store. docs/evaluation.md defines them."""

    extractor: str
    samples: BySource[int]
    fid: float
    kid: float
    inception_score: BySource[float] = Field(validation_alias="is", serialization_alias="is")
    diversity: float | None
    alignment: Alignment
