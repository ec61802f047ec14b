"""Machine images. An id belongs to one region, but a copy keeps its name and owner."""

from ray_fallback_provider.backends.ec2.api import Api, Json, where
from ray_fallback_provider.backends.ec2.errors import is_missing
from ray_fallback_provider.backends.ec2.node_config import Draft
from ray_fallback_provider.backends.errors import CloudError
from ray_fallback_provider.config.errors import ConfigError

_AGENT_MARK = "T6Iq2faj"  # Ray looks for this in the name of an image that has the CloudWatch agent


def wants_default(config: Json) -> bool:
    return config.get("ImageId", "").lower() in ("", "latest_dlami")


def is_alias(image_id: str) -> bool:
    """EC2 resolves it at each launch, in that region."""
    return image_id.startswith("resolve:ssm:")


def describe(api: Api, image_id: str) -> Json | None:
    try:
        return next(iter(api.insist("describe_images", ImageIds=[image_id])["Images"]), None)
    except CloudError as error:
        if is_missing(error):
            return None
        raise


def counterpart(api: Api, one: Draft) -> str:
    """The id here of the image that the node type uses in its own region."""
    image_id = one.config["ImageId"]
    if original := describe(api.in_region(one.origin), image_id):
        filters = [where("name", original.get("Name", ""))]
        copies = api.insist(
            "describe_images", Owners=[original["OwnerId"]], Filters=filters, IncludeDeprecated=True
        )
        if copies["Images"]:
            return copies["Images"][0]["ImageId"]
    raise ConfigError.at(
        one.path("ImageId"),
        f"`{one.name}` uses {image_id} of {one.origin}, and {api.region} has no image of that name and owner",
        "Copy the image there, or give this pool an ImageId.",
    )


def mark_cloudwatch_agent(api: Api, config: Json) -> None:
    """Ray installs the agent on each node that lacks this tag."""
    image = None if is_alias(config["ImageId"]) else describe(api, config["ImageId"])
    if image and _AGENT_MARK in image.get("Name", ""):
        tag = {"Key": "cloudwatch-agent-installed", "Value": "True"}
        config.setdefault("TagSpecifications", []).append({"ResourceType": "instance", "Tags": [tag]})
