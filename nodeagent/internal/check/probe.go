package check

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"muster/internal/base/textfmt"
	"muster/pb"
)

const (
	maxRedirects = 5
	// maxScriptOutput is how many bytes of a script's output are kept.
	maxScriptOutput = 200
)

// probe runs a check once. A nil error is a pass.
func probe(ctx context.Context, t Target) error {
	timeout := t.Spec.Timeout.AsDuration()
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	var err error
	switch t.Spec.Type {
	case pb.Check_http:
		err = probeHTTP(ctx, t)
	case pb.Check_tcp:
		err = probeTCP(ctx, t)
	case pb.Check_grpc:
		err = probeGRPC(ctx, t)
	case pb.Check_script:
		err = probeScript(ctx, t)
	default:
		err = fmt.Errorf("this node does not know checks of type %s; upgrade it", t.Spec.Type)
	}

	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("no answer within %s", textfmt.Duration(timeout))
	}
	// The local port in a network error differs each time, and would make each failure a new status.
	if op, ok := errors.AsType[*net.OpError](err); ok {
		op.Source = nil
		return op
	}
	return err
}

func tlsConfig(spec *pb.Check) *tls.Config {
	return &tls.Config{ServerName: spec.TlsServerName, InsecureSkipVerify: spec.TlsSkipVerify}
}

func newHTTPRequest(ctx context.Context, t Target) (*http.Request, error) {
	spec := t.Spec
	scheme := "http://"
	if spec.Tls {
		scheme = "https://"
	}
	req, err := http.NewRequestWithContext(ctx, spec.Method, scheme+t.Address+spec.Path, strings.NewReader(spec.Body))
	if err != nil {
		return nil, err
	}
	for _, h := range spec.Headers {
		req.Header[http.CanonicalHeaderKey(h.Name)] = h.Values
	}
	if host := req.Header.Get("Host"); host != "" {
		req.Host = host
	}
	return req, nil
}

// probeHTTP passes on a 2xx status, and takes 429 for a warning.
func probeHTTP(ctx context.Context, t Target) error {
	spec := t.Spec
	req, err := newHTTPRequest(ctx, t)
	if err != nil {
		return err
	}
	client := http.Client{
		Transport: &http.Transport{
			// The transport's own context would outlast the probe.
			DialContext:       func(context.Context, string, string) (net.Conn, error) { return t.dial(ctx) },
			TLSClientConfig:   tlsConfig(spec),
			DisableKeepAlives: true,
		},
		// A node dials nothing that its user did not name, so it follows no redirect to another address.
		CheckRedirect: func(next *http.Request, via []*http.Request) error {
			if next.URL.Host != t.Address || len(via) > maxRedirects {
				return http.ErrUseLastResponse
			}
			return nil
		},
	}

	response, err := client.Do(req)
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		return wrapped.Err
	}
	if err != nil {
		return err
	}
	response.Body.Close()

	if response.StatusCode/100 == 2 {
		return nil
	}
	err = fmt.Errorf("%s %s: %s", spec.Method, spec.Path, response.Status)
	if response.StatusCode == http.StatusTooManyRequests {
		return warning{err}
	}
	return err
}

// localAddress matches the local address in the text of a network error. gRPC keeps
// only the text, so probe cannot remove the address as it does from a net.OpError.
var localAddress = regexp.MustCompile(`\S+:\d+->`)

func probeGRPC(ctx context.Context, t Target) error {
	creds := insecure.NewCredentials()
	if t.Spec.Tls {
		creds = credentials.NewTLS(tlsConfig(t.Spec))
	}
	dial := func(ctx context.Context, _ string) (net.Conn, error) { return t.dial(ctx) }
	conn, err := grpc.NewClient("passthrough:///"+t.Address, grpc.WithTransportCredentials(creds), grpc.WithContextDialer(dial))
	if err != nil {
		return err
	}
	defer conn.Close()

	response, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{Service: t.Spec.GrpcService})
	if err != nil {
		return errors.New(localAddress.ReplaceAllString(status.Convert(err).Message(), ""))
	}
	if response.Status != healthpb.HealthCheckResponse_SERVING {
		return fmt.Errorf("the server says %s", response.Status)
	}
	return nil
}

// probeScript passes on exit code 0, and takes 1 for a warning.
func probeScript(ctx context.Context, t Target) error {
	var output headBuffer
	code, err := t.Script(ctx, &output)
	if err != nil || code == 0 {
		return err
	}

	// Clipping one byte short marks output that was cut, so that Redact also finds a secret of which only the start is left.
	text := textfmt.Truncate(string(output), maxScriptOutput-1)
	if t.Redact != nil {
		text = t.Redact(text)
	}
	text = strings.Join(strings.Fields(text), " ")

	err = fmt.Errorf("exit status %d", code)
	if text != "" {
		err = fmt.Errorf("%w: %s", err, text)
	}
	if code == 1 {
		return warning{err}
	}
	return err
}

// headBuffer keeps the first maxScriptOutput bytes that are written to it.
type headBuffer []byte

func (b *headBuffer) Write(p []byte) (int, error) {
	*b = append(*b, p[:min(len(p), maxScriptOutput-len(*b))]...)
	return len(p), nil
}
