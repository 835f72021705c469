"""Tables across ranks: where their parts lie, and the exchange of ids, rows and gradients."""
