package docker

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/url"

	"github.com/containerd/errdefs/pkg/errhttp"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"
	"github.com/moby/moby/client/pkg/versions"
)

// An engine before Docker 25 reads a container's MAC address from a field that the
// client library no longer has. For that one case, this file makes the request itself.

// endpointMACVersion is the first version of the API that takes the address with the container's endpoint.
const endpointMACVersion = "1.44"

// createContainer is the client's ContainerCreate, except that a MAC address also works on an old engine.
func (d *Driver) createContainer(ctx context.Context, options client.ContainerCreateOptions) (client.ContainerCreateResult, error) {
	if options.NetworkingConfig != nil && versions.LessThan(d.engine().ClientVersion(), endpointMACVersion) {
		for _, endpoint := range options.NetworkingConfig.EndpointsConfig {
			if len(endpoint.MacAddress) > 0 {
				return d.createWithMAC(ctx, options, net.HardwareAddr(endpoint.MacAddress))
			}
		}
	}
	return d.engine().ContainerCreate(ctx, options)
}

func (d *Driver) createWithMAC(
	ctx context.Context, options client.ContainerCreateOptions, mac net.HardwareAddr,
) (client.ContainerCreateResult, error) {
	var request struct {
		container.CreateRequest
		MacAddress string
	}
	request.Config = options.Config
	request.HostConfig = options.HostConfig
	request.NetworkingConfig = options.NetworkingConfig
	request.MacAddress = mac.String()

	response, err := d.post(ctx, "/containers/create?name="+url.QueryEscape(options.Name), request)
	if err != nil {
		return client.ContainerCreateResult{}, err
	}
	defer response.Body.Close()

	var answer struct {
		client.ContainerCreateResult
		Message string
	}
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil {
		return client.ContainerCreateResult{}, err
	}
	if response.StatusCode != http.StatusCreated {
		return client.ContainerCreateResult{}, fmt.Errorf("%w: %s", errhttp.ToNative(response.StatusCode), answer.Message)
	}
	return answer.ContainerCreateResult, nil
}

// post sends a value to the engine as JSON, on a connection of its own.
func (d *Driver) post(ctx context.Context, path string, value any) (*http.Response, error) {
	body, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	address := "http://" + client.DummyHost + "/v" + d.engine().ClientVersion() + path
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, address, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/json")

	dial := func(ctx context.Context, _, _ string) (net.Conn, error) { return d.engine().Dialer()(ctx) }
	httpClient := &http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
	return httpClient.Do(req)
}
