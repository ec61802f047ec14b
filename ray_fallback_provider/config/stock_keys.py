"""The mappings under `provider` that Ray's own code reads. They stay dicts, but no key in them is ignored."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, GetPydanticSchema, with_config
from typing_extensions import Required, TypedDict  # pydantic needs this TypedDict before Python 3.12

_closed = with_config(ConfigDict(extra="forbid"))


@_closed
class SecurityGroupKeys(TypedDict, total=False):
    GroupName: str
    IpPermissions: list[dict[str, Any]]


@_closed
class KeyPairKeys(TypedDict, total=False):
    key_name: str


@_closed
class AwsCredentialsKeys(TypedDict, total=False):
    aws_access_key_id: str | None
    aws_secret_access_key: str | None
    aws_session_token: str | None
    # Ray hands the whole mapping to boto3, so these work there too.
    endpoint_url: str | None
    verify: bool | str | None
    use_ssl: bool


@_closed
class GcpCredentialsKeys(TypedDict, total=False):
    type: Required[Literal["service_account", "credentials_token"]]
    credentials: Required[str]


@_closed
class CloudWatchPartKeys(TypedDict, total=False):
    config: str | None
    name: str | None
    retryer: dict[str, Any]
    CLOUDWATCH_AGENT_INSTALLED_AMI_TAG: str


@_closed
class CloudWatchKeys(TypedDict, total=False):
    agent: CloudWatchPartKeys
    dashboard: CloudWatchPartKeys
    alarm: CloudWatchPartKeys


def _with_keys(keys: type) -> GetPydanticSchema:
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(keys))


SecurityGroup = Annotated[dict[str, Any], _with_keys(SecurityGroupKeys)]
KeyPair = Annotated[dict[str, Any], _with_keys(KeyPairKeys)]
AwsCredentials = Annotated[dict[str, Any], _with_keys(AwsCredentialsKeys)]
GcpCredentials = Annotated[dict[str, Any], _with_keys(GcpCredentialsKeys)]
CloudWatch = Annotated[dict[str, Any], _with_keys(CloudWatchKeys)]
