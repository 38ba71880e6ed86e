"""These modules pack Dynamo's graphs for Inductor, and read the code that Inductor generates."""
