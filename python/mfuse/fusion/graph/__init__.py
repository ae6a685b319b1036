"""Reading and editing the FX graphs that Dynamo captures. Nothing here knows a pattern."""
