"""The result's models. `result.json`, the resource's status and every report are made from them."""
