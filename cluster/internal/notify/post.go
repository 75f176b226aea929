package notify

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// requestTimeout is how long a receiver has to answer one request.
const requestTimeout = 10 * time.Second

// client uses no proxy and follows no redirect, because a node dials nothing that its user did not name.
var client = http.Client{
	Timeout:       requestTimeout,
	Transport:     &http.Transport{DisableKeepAlives: true},
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

// post sends one webhook. Its errors leave out the receiver's URL, whose path is often a secret.
func post(ctx context.Context, receiver string, body *pb.Notification, format pb.Notify_Format) error {
	text, err := encode(body, format)
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, receiver, bytes.NewReader(text))
	if err != nil {
		return errors.New("its url is not valid")
	}
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("Idempotency-Key", body.Id)

	response, err := client.Do(req)
	if err != nil {
		if withURL, ok := errors.AsType[*url.Error](err); ok {
			return withURL.Err
		}
		return err
	}
	response.Body.Close()
	if response.StatusCode/100 != 2 {
		return fmt.Errorf("%s answered %s", req.URL.Host, textfmt.Truncate(response.Status, 100))
	}
	return nil
}

func encode(body *pb.Notification, format pb.Notify_Format) ([]byte, error) {
	if format == pb.Notify_text {
		return json.Marshal(map[string]string{"text": chatEscaper.Replace(body.Text)})
	}
	return protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true}.Marshal(body)
}
