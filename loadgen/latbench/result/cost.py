"""What serving costs, in the currency of the manifest's prices."""

from latbench.result.base import Data, Figure


class Cost(Data):
    per_million_output_tokens: Figure | None = None
    per_thousand_requests: Figure | None = None
