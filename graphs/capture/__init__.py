"""Records what a model really computes, and cuts any model into the stages of a Graph."""
