"""The stages of AOTAutograd, which traces the graph that Dynamo made to ATen ops, with their gradients."""
